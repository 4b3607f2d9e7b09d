"""What every activity shares: claiming an address, staying alive, and ending safely."""
