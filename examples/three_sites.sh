#!/usr/bin/env bash
# Runs a coordinator and three sites as separate processes on this machine, with TLS and node authentication.
# The sites teach MiniLM to sort the demo's generated support tickets by topic, each on a third of them.
set -euo pipefail

tickets=$(cd "$(dirname "$0")/../configs/tickets" && pwd)
sites=(lyon oslo rome)
mkdir -p runs
cd "$(mktemp -d "$PWD/runs/sites.XXXX")"
export OMP_NUM_THREADS=1 # The four programs share this machine's cores.

mkdir rows
for index in "${!sites[@]}"; do
    awk "NR % ${#sites[@]} == $index" "$tickets/train.jsonl" >"rows/${sites[index]}.jsonl"
done

lightning-lora deploy --config classify --config federated --output federation --address "127.0.0.1:${PORT:-9092}" \
    --model.model_name_or_path sentence-transformers/all-MiniLM-L6-v2 --data.text_column prompt --data.label_column topic \
    --data.train 'rows/*.jsonl' --data.validation "$tickets/validation.jsonl" \
    --federated.partition files --federated.rounds 5 --round_timeout 300

trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
for site in "${sites[@]}"; do
    lightning-lora join "federation/sites/$site" --data.train "rows/$site.jsonl" >"$site.log" 2>&1 &
done
echo "The sites write their output to $PWD/<site>.log"
lightning-lora coordinate "$PWD/federation/coordinator"
