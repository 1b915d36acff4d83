"""Model families, their layers and kernels, LoRA, and the chunked head."""
