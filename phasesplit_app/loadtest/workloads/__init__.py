"""What a load test or a plan sends, and when: request lengths, prompts and arrival times."""
