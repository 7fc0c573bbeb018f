"""Taking an exported model elsewhere: to the Hugging Face Hub, or to Ollama."""
