"""What planning takes and gives: plain arithmetic on shapes and the budget, never on the clock."""
