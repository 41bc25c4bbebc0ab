"""Language models: converting checkpoints, generating text, and measuring what a model predicts."""
