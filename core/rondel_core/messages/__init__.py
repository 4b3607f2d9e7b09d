"""What is stored, or passed between the client, the workflow and the activities."""
