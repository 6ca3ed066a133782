#!/usr/bin/env bash
# Reproduce the study in docs/findings.md.
#
#   examples/reproduce_findings.sh tables space/bundled   # print the tables of the bundled runs; needs no model
#   examples/reproduce_findings.sh runs study             # make the runs in ./study; about seven hours on two CPU cores
#   examples/reproduce_findings.sh photographs study      # the runs on photographs; about half an hour
#   examples/reproduce_findings.sh selective study        # the mixture, after `photographs`; about two hours
#   examples/reproduce_findings.sh tables study
#
# `photographs` needs clones of the two repositories in space/bundled/photographs/CREDITS.md, in the working directory.
# SIZES lists its numbers of training images, up to 512.
# If a stage is interrupted, the same command resumes it.
set -euo pipefail

EXAMPLES=$(dirname "$0")
LARGE=HuggingFaceTB/SmolVLM2-500M-Video-Instruct
SMALL=HuggingFaceTB/SmolVLM-256M-Instruct
UNTILED=--processor-arg=do_image_splitting=false
HALF=--dtype=bfloat16
CIRCLES=--filter=factor=baseline
SHORT=--max-new-tokens=32
LONG=--max-new-tokens=128

# Usage: evaluate_model SUBDIRECTORY MODEL [OPTION...]
evaluate_model() {
    python -m eval --output-dir "$RUNS/$1" --model "$2" $UNTILED "${@:3}"
}

make_runs() {
    local tuned="tuned:file=$RUNS/gains.safetensors"
    local second_seed="--dataset=$RUNS/second-seed"
    local candidates=(--reweight amplify:layers=late --reweight pai --reweight vcd)

    # 1. How well do they count?
    for model in $LARGE $SMALL; do
        evaluate_model grid $model
        evaluate_model anchor $model --config anchor
        evaluate_model attention $model --limit 90 --record-attention
    done
    evaluate_model ladder $LARGE $HALF --prompts ladder
    evaluate_model ladder $SMALL --prompts ladder
    evaluate_model attention $LARGE $CIRCLES $SHORT --reweight balance:layers=late --record-attention
    for config in binding magnitude arrangement subitizing; do
        evaluate_model configs $LARGE --config $config --limit 100
    done

    # 2. Do they see the count?
    python -m eval diagnose --model $LARGE $UNTILED --layouts 4 --out "$RUNS/diagnosis-500M" \
        --output-dir "$RUNS/diagnoses"
    python -m eval diagnose --model $SMALL $UNTILED $HALF --layouts 2 --out "$RUNS/diagnosis-256M" \
        --output-dir "$RUNS/diagnoses"

    # 3. What helps?
    python -m eval tune --model $LARGE $UNTILED $HALF --out "$RUNS/gains.safetensors"
    python -m dataset_builder --seed 1 --out "$RUNS/second-seed"
    evaluate_model sweep $LARGE $CIRCLES $SHORT --reweight paper --run-broken
    evaluate_model sweep $LARGE $CIRCLES $SHORT --reweight balance:layers=late --reweight amplify:layers=late --controls
    evaluate_model methods $LARGE $HALF $CIRCLES $SHORT --reweight published --reweight "$tuned" --controls
    evaluate_model confirm $LARGE $HALF $CIRCLES $SHORT "$second_seed" "${candidates[@]}" --reweight "$tuned" --controls
    evaluate_model no-example $LARGE $CIRCLES $SHORT "$second_seed" --prompts ladder "${candidates[@]}" --controls
    for prompts in paraphrases think-then-count point-then-count; do
        evaluate_model prompts $LARGE $HALF $CIRCLES $LONG --prompts $prompts
    done
    evaluate_model prompts $LARGE $HALF $CIRCLES $LONG "$second_seed" --prompts paraphrases

    # 4. Do the tuned gains transfer?
    evaluate_model tuned $LARGE $HALF --reweight "$tuned"
    evaluate_model transfer $LARGE $HALF --config binding --limit 100 --reweight "$tuned"
}

# Usage: tune_readouts DATASET [OPTION...]. The runs score all test images, so `tune` needs only a few.
tune_readouts() {
    local dataset=$RUNS/datasets/$1 size tuning
    mkdir -p "$RUNS/photographs/$1"
    for size in ${SIZES:-64 512}; do
        tuning=$RUNS/tunings/$1/readout-$size
        python -m eval tune --model $LARGE $UNTILED --dataset "$dataset" "${@:2}" --method readout --limit $size \
            --test-limit 8 --out "$tuning"
        python -m eval predict --model $LARGE --tuned "$tuning" "$dataset/images/test" \
            > "$RUNS/photographs/$1/readout-$size.csv"
        evaluate_model "photographs/$1" $LARGE --dataset "$dataset" --tuned "$tuning"
    done
}

# 5. Can it count a user's photographs?
make_photograph_runs() {
    python "$EXAMPLES/split_photographs.py" . "$RUNS/datasets"
    tune_readouts apples --group-pattern '(.+)_[0-9]+'
    tune_readouts cells --class-name "RBC=red blood cells" --class-name "WBC=white blood cells" \
        --class-name Platelets=platelets
}

# 6. Can a fix count only what is asked? A time limit ends each fit, so its step count depends on the machine.
make_selective_runs() {
    local method tuning third_seed="--dataset=$RUNS/third-seed" lora=$RUNS/tunings/selective-lora
    python -m dataset_builder --config binding --config scenes --split train --layouts-per-count 4
    python -m dataset_builder --seed 2027 --config main --config binding --out "$RUNS/third-seed"
    for method in lora gains; do
        tuning=$RUNS/tunings/selective-$method
        OMP_NUM_THREADS=1 python -m eval tune --model $LARGE $UNTILED --config main,binding,scenes --limit 300 \
            --test-limit 8 --method $method --steps 100000 --fit-time-limit 18 --no-learning-curve --out "$tuning"
        local options=("$third_seed" --tuned "$tuning")
        [ $method = lora ] || options+=(--controls)
        evaluate_model selective/main $LARGE "${options[@]}" --filter prompt_level=P1,P5 --limit 72
        evaluate_model selective/binding $LARGE "${options[@]}" --config binding --limit 64
    done
    evaluate_model selective/photographs/apples $LARGE --tuned "$lora" --limit 64 --dataset "$RUNS/datasets/apples" \
        --group-pattern '(.+)_[0-9]+'
    evaluate_model selective/photographs/cells $LARGE --tuned "$lora" --limit 64 --dataset "$RUNS/datasets/cells" \
        --class-name "RBC=red blood cells" --filter "label=red blood cells"
}

# Usage: print_table NAME ARGUMENT...
print_table() {
    printf '\n===== %s\n' "$1"
    python -m eval "${@:2}"
}

print_tables() {
    local large=${LARGE/\//--} small=${SMALL/\//--}

    print_table grid report "$RUNS/grid" --metrics mrce,capped_mrce,accuracy,answer_rate,anchor_rate
    print_table grid-models compare "$RUNS/grid"
    print_table grid-factors report "$RUNS/grid" --by factor --metrics mrce,anchor_rate
    print_table grid-prompts report "$RUNS/grid" --by prompt_level --metrics mrce
    print_table ladder report "$RUNS/ladder" --metrics mrce,capped_mrce,accuracy
    print_table ladder-models compare "$RUNS/ladder"
    print_table ladder-counts report "$RUNS/ladder" --by count_bucket --metrics mrce
    print_table ladder-factors report "$RUNS/ladder" --by factor --metrics mrce
    print_table ladder-prompts report "$RUNS/ladder" --by prompt_level --metrics mrce,capped_mrce
    print_table example-500M compare "$(find_baseline_run "$RUNS/tuned/$large")" "$RUNS/ladder/$large" --format md
    print_table example-256M compare "$RUNS/grid/$small" "$RUNS/ladder/$small" --format md
    print_table anchor report "$RUNS/anchor" --by level --metrics mrce,bias,anchor_rate
    print_table anchor-models compare "$RUNS/anchor"
    print_table attention report "$RUNS/attention" --metrics attention_image,attention_objects,attention_objects_by_area
    print_table attention-counts report "$RUNS/attention" --by count_bucket --metrics attention_image
    print_table attention-factors report "$RUNS/attention" --by factor --metrics attention_image
    print_table attention-prompts report "$RUNS/attention" --by prompt_level --metrics attention_image
    print_table configs report "$RUNS/configs" --by level --metrics mrce

    print_table sweep compare "$RUNS/sweep"
    print_table methods compare "$RUNS/methods"
    print_table confirm compare "$RUNS/confirm"
    print_table no-example compare "$RUNS/no-example"
    print_table prompts report "$RUNS/prompts" --by prompt_level --metrics mrce,answer_rate

    print_table tuned report "$RUNS/tuned" --metrics mrce,capped_mrce,accuracy,anchor_rate
    print_table tuned-change compare "$RUNS/tuned"
    print_table tuned-levels report "$RUNS/tuned" --by level --metrics mrce
    print_table tuned-prompts report "$RUNS/tuned" --by prompt_level --metrics mrce
    print_table transfer compare "$RUNS/transfer"

    if [ -d "$RUNS/photographs" ]; then
        print_table apples report "$RUNS/photographs/apples" --metrics mrce,capped_mrce
        print_table cells report "$RUNS/photographs/cells" --by label --metrics mrce,capped_mrce
        python "$EXAMPLES/score_photographs.py" "$RUNS/photographs"
    fi
    if [ -d "$RUNS/selective" ]; then
        print_table selective-main report "$RUNS/selective/main" --metrics mrce
        print_table selective-main-change compare "$RUNS/selective/main"
        print_table selective-binding report "$RUNS/selective/binding" --metrics mrce
        print_table selective-binding-change compare "$RUNS/selective/binding"
        print_table selective-apples compare "$RUNS/selective/photographs/apples"
        print_table selective-cells compare "$RUNS/selective/photographs/cells"
    fi
}

# Usage: find_baseline_run MODEL_DIRECTORY. A run id depends on library versions, so it cannot be hard-coded.
find_baseline_run() {
    dirname "$(grep -lE '"baseline_id": ?null' "$1"/*/run.json)"
}

RUNS=${2:-study}
case ${1:-} in
    runs) make_runs ;;
    photographs) make_photograph_runs ;;
    selective) make_selective_runs ;;
    tables) print_tables ;;
    *) echo "usage: $0 runs|photographs|selective|tables [DIRECTORY]" >&2; exit 2 ;;
esac
