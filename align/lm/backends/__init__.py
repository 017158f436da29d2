"""What differs between devices."""
