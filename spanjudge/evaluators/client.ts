export type JsonValue = string | number | boolean | null | readonly JsonValue[] | { readonly [key: string]: JsonValue };

export interface EvaluatorOptions {
  /** The address of `spanjudge serve`. The default is http://127.0.0.1:4318. */
  baseUrl?: string;
  /** The server's bearer token, if it has one. */
  token?: string;
  /** The evaluator's key in the server's config, if that is not the metric's name. */
  name?: string;
}

export interface EvaluationResult<Label extends string> {
  score: number;
  label: Label;
  explanation: string | null;
  metadata: { [key: string]: JsonValue };
}

export interface Evaluator<RecordType, Label extends string> {
  readonly name: string;
  /** Rejects with an EvaluationError if the record is skipped or the evaluation fails. */
  evaluate(record: RecordType, options?: { signal?: AbortSignal }): Promise<EvaluationResult<Label>>;
}

export class EvaluationError extends Error {
  readonly status: "skipped" | "error";

  constructor(status: "skipped" | "error", message: string) {
    super(message);
    this.status = status;
  }
}

function remoteEvaluator<RecordType, Label extends string>(
  metric: string,
  { baseUrl = "http://127.0.0.1:4318", token, name = metric }: EvaluatorOptions,
): Evaluator<RecordType, Label> {
  const url = `${baseUrl.replace(/\/+$/, "")}/v1/evaluators/${encodeURIComponent(name)}/evaluate`;
  const headers = { "Content-Type": "application/json", ...(token ? { Authorization: `Bearer ${token}` } : {}) };
  return {
    name,
    async evaluate(record, { signal } = {}) {
      const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(record), signal: signal ?? null });
      if (!response.ok) {
        throw new EvaluationError("error", `${name}: HTTP ${response.status}: ${await response.text()}`);
      }
      const reply = (await response.json()) as EvaluationResult<Label> & { status: "ok" | "skipped" | "error" };
      const { status, score, label, explanation, metadata } = reply;
      if (status !== "ok") {
        throw new EvaluationError(status, `${name}: ${explanation}`);
      }
      return { score, label, explanation, metadata };
    },
  };
}
