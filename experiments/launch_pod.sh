#!/usr/bin/env bash
# Runs a sweep on every worker of a Cloud TPU pod. Run it again after a pre-emption, and it resumes.
#
#     experiments/launch_pod.sh POD ZONE experiments/paper/supcon-table.toml gs://BUCKET/runs [SWEEP OPTIONS]
#
# The workers get this checkout's last commit, the sweep file and, if JAXPROMPT_DATA is set, that folder.
# They need the right to write in the bucket, and fetch a Python of their own with uv.
# The sweep goes on if the connection drops. Run the same command to follow its output again.
# This has run only against a stand-in for gcloud, and never on a real pod.
set -euo pipefail
if [ $# -lt 4 ] || [ ! -f "$3" ] || [[ $4 != gs://* ]]; then
  echo "Usage: $0 POD ZONE SWEEP_FILE gs://BUCKET/FOLDER [SWEEP OPTIONS]" >&2
  exit 2
fi
pod=$1 zone=$2 file=$3 out=$4
shift 4

bundle=$(mktemp -d)
trap 'rm -rf "$bundle"' EXIT
git -C "$(dirname "$0")/.." archive --output "$bundle/code.tar" HEAD
cp "$file" "$bundle/sweep.toml"
if [ -n "${JAXPROMPT_DATA:-}" ]; then
  tar -czhf "$bundle/data.tgz" -C "$JAXPROMPT_DATA" .
fi

# Each launch unpacks into a folder of its own, so that nothing is left over from the last.
remote=jaxprompt-launch-$(date +%s)
cat > "$bundle/run.sh" <<SCRIPT
set -euo pipefail
cd $remote
mkdir code data
tar -xf code.tar -C code
[ ! -f data.tgz ] || tar -xzf data.tgz -C data
python3 -m pip install --quiet --target tools uv
tools/bin/uv venv --quiet --allow-existing --python 3.14 ../jaxprompt-venv
python=../jaxprompt-venv/bin/python
tools/bin/uv pip install --quiet --python \$python --reinstall-package jaxprompt \\
  --constraint code/requirements.txt './code[tpu,tfds,wordnet]'
if grep -q 'augment\|wordnet' sweep.toml; then \$python -m nltk.downloader -q wordnet; fi
JAXPROMPT_DATA=data \$python -m jaxprompt sweep sweep.toml $(printf '%q ' --distributed --out "$out" "$@")
SCRIPT

# The sweep runs detached from the connection, and holds a lock so that a second launch only follows it.
cat > "$bundle/start.sh" <<SCRIPT
exec 9> jaxprompt.lock
if flock --nonblock 9; then
  rm -f jaxprompt.status
  setsid nohup bash -c 'bash $remote/run.sh; echo \$? > jaxprompt.status' > jaxprompt.log 2>&1 < /dev/null &
else
  echo "A sweep is already running here, so this one was not started. Its output follows."
fi
exec 9>&-
flock jaxprompt.lock true &
tail --lines +1 --follow=name --retry --sleep-interval 0.2 --pid \$! jaxprompt.log
exit "\$(cat jaxprompt.status)"
SCRIPT

workers=(--zone "$zone" --worker all)
gcloud compute tpus tpu-vm scp --recurse "$bundle" "$pod:$remote" "${workers[@]}"
gcloud compute tpus tpu-vm ssh "$pod" "${workers[@]}" --command "bash $remote/start.sh"
