name: document_relevance
description: Whether a retrieved document helps to answer the query.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether a retrieved document helps to answer a query.

      <query>
      {{query}}
      </query>

      <document>
      {{document}}
      </document>

      - "relevant": the document holds the answer, a part of it, or a fact that is needed to work it out. It may use other
        words or another language, and most of it may be about something else.
      - "irrelevant": it holds none of those. Sharing a topic or keywords with the query is not enough, and neither is
        answering the same question about another product, person, place or time.

      Do not judge whether the document is true or well written.
choices:
  relevant: 1
  irrelevant: 0
inputs:
  query: What was searched for.
  document: The text of one retrieved document.
