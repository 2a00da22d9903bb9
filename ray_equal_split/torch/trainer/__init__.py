"""What the Hugging Face and TRL trainers share."""
