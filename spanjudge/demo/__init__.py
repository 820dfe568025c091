"""A sample support bot and the monitors that score it. No model is called: its replies come from templates."""
