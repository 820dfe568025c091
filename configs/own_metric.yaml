# Your own judge, as one metric file. Needs OPENAI_API_KEY.
#   spanjudge preview answers --config configs/own_metric.yaml
judges:
  default: {model: gpt-4o-mini}

evaluators:
  next_step: {metric: metrics/next_step.yaml}

monitors:
  answers:
    scope: trace
    sample: 0.1
    evaluators: [next_step]

budget: {usd_per_day: 2}
