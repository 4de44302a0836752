"""Training: recipes, the data split, one loop, and the stages that run on it."""
