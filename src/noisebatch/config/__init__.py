"""The schema of `conf/`, its checks, and building objects from it. Free of torch."""
