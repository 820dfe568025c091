# The demo's monitors. No evaluator here needs a key. While the demo runs, a saved edit takes effect at once.
evaluators:
  grounded: {use: word_overlap}           # the share of the answer's words that its sources hold
  valid_tool_call: {use: tool_arguments}  # whether a call fits the tool's JSON Schema
  no_loops: {use: no_loops}               # whether the bot avoids repeating a call that gets it nowhere
  on_topic:                               # the share of the question's words that a document holds
    use: word_overlap
    threshold: 0.5
    input_mapping: {output: query, reference: document}
  ends_with_thanks:                       # whether the customer's last message is a thank-you
    use: contains_keyword
    keyword: thank
    case_sensitive: false
    input_mapping: {output: input}

monitors:
  answers:
    scope: trace
    where: "kind IN ('RETRIEVER', 'TOOL') AND status = 'OK'"
    quiet: 1s
    evaluators: [grounded]
  tool_calls:
    scope: span
    where: "kind = 'LLM' AND tool_calls IS NOT NULL"
    evaluators: [valid_tool_call]
  steps:
    scope: trace
    where: "kind = 'TOOL'"
    quiet: 1s
    evaluators: [no_loops]
  retrieval:
    scope: document
    evaluators: [on_topic]
  conversations:
    scope: session
    quiet: 1s
    evaluators: [ends_with_thanks]
