"""What the tests share: plain versions of the mathematics, small jobs, and finished runs."""
