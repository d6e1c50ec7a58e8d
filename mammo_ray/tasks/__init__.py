"""What is learnt: examples, augmentation, the head, the loss and the scores."""
