"""Opens users' files, on this machine or on the Hugging Face Hub."""
