"""Networks and weights from elsewhere: torchvision, timm, a file, or a module of the user."""
