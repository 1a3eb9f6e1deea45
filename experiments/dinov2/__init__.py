"""A pretrained DINOv2, fine-tuned on five tasks of CIFAR-100."""
