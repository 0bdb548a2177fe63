"""Tables as people save them. Free of torch."""
