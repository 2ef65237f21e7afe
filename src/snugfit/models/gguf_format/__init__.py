"""llama.cpp's GGUF files: opening one as a model, and writing a model or an adapter as one."""
