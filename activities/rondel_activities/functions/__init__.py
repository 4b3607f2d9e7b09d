"""Running users' functions, commands, tools and approvals."""
