# A judge on a sample of a retrieval application's answers and documents, under a budget. Needs OPENAI_API_KEY.
#   spanjudge backfill answers --dry-run --config configs/rag.yaml
judges:
  default: {model: gpt-4o-mini}

evaluators:
  hallucination: {use: hallucination}
  relevance: {use: relevance}
  document_relevance: {use: document_relevance}

monitors:
  answers:
    scope: trace
    where: "kind = 'RETRIEVER'"  # a trace matches when any of its spans does
    sample: 0.1
    evaluators: [hallucination, relevance]
  retrieval:                     # the `retrievals` view then has precision, MRR and nDCG
    scope: document
    sample: 0.05                 # samples nest, so these traces' answers are judged too
    budget: {usd_per_day: 1}
    evaluators: [document_relevance]

budget: {usd_per_day: 5}
