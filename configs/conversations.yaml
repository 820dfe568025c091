# A judge on whole conversations: the traces that share a session id. Needs OPENAI_API_KEY.
#   spanjudge serve --config configs/conversations.yaml
judges:
  default: {model: gpt-4o-mini}

evaluators:
  resolved: {use: resolution}
  patient:
    use: criteria
    criteria: patience
    description: the assistant stays calm and helpful, however often it is asked
    input_mapping: {output: conversation}

monitors:
  conversations:
    scope: session
    quiet: 15m  # with no new span for this long, a conversation counts as over
    sample: 0.2
    evaluators: [resolved, patient]

budget: {usd_per_day: 2}
