"""What each layer learns, and which layers are trained."""
