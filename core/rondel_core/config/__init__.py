"""Settings, and what follows from them: endpoints, secrets and receivers."""
