"""The small model behind `use: learned` and adaptive sampling: cheap features of a target, and logistic regression."""
