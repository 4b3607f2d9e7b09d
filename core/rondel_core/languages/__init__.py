"""What a flow's author writes inside its keys: expressions, templates, regular expressions and schemas."""
