"""The step of `clipped_grad` as one graph: Dynamo captures the loss, and Inductor runs the step."""
