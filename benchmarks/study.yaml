# The blocks and recipes at size=tiny, over pretraining seeds. Run it from the repository's root, with data/ as
# docs/results.md describes it:
#
#   cramming-sas compare config=benchmarks/study.yaml
out: runs/study
size: tiny
recipe: fast
budget: 16Mtok
seeds: [0, 1, 2]
data: {source: data/text, tokens: 60Mtok}
group:
  main:
    blocks: [pre_ln, sas, sas_p]
  detection:
    blocks: [sas_p]
    recipe: fast_rtd
    budget: 12.5Mtok  # takes as long as 16M tokens of `fast` on one CPU core
  single_seed:
    blocks: [parallel, v_skipinit, sas_p_no_norm]
    seeds: [0]
glue:
  source: data/glue
  tasks: [cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte]
  seeds: [0]
  epochs: 2
  max_train_rows: 4000
tasks: [benchmarks/tasks/blimp_sample.yaml, benchmarks/tasks/scifact.yaml]
