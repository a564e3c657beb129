"""Shows a load test to people: progress, summary tables, charts and the HTML report."""
