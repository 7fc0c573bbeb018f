"""Loading, adapting, running and saving Hugging Face models. Nothing here imports Lightning."""
