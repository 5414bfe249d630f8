"""What is settled at start-up: the checked settings, the rules, and what is said of them."""
