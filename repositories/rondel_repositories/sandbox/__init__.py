"""Confining the commands that run in a copy. It guards against accidents, and is no defence against an attacker."""
