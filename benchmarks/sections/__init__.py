"""The measurements that `make bench` and `make bench-peers` run. Each returns Markdown."""
