"""The passes between a model's steps and its planned launches."""
