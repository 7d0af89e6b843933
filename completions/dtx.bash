# bash completion for dtx. Written by `python -m scripts.describe_cli`. Do not edit.

_dtx() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
    local command=dtx word options words paths
    # bash splits --format=json into three words.
    if [[ $current == = ]]; then
        current=
    elif [[ $previous == = ]]; then
        previous=${COMP_WORDS[COMP_CWORD - 2]}
        [[ $previous == -* ]] || return 0
    fi
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        case "$command $word" in
            'dtx example') command+=" $word" ;;
            'dtx expand') command+=" $word" ;;
            'dtx plan') command+=" $word" ;;
            'dtx init') command+=" $word" ;;
            'dtx explain') command+=" $word" ;;
            'dtx check') command+=" $word" ;;
            'dtx diff') command+=" $word" ;;
            'dtx validate') command+=" $word" ;;
            'dtx run') command+=" $word" ;;
            'dtx bench') command+=" $word" ;;
            'dtx gather') command+=" $word" ;;
            'dtx worker') command+=" $word" ;;
            'dtx schema') command+=" $word" ;;
            'dtx inspect') command+=" $word" ;;
            'dtx inspect layouts') command+=" $word" ;;
            'dtx inspect collectives') command+=" $word" ;;
            'dtx inspect costs') command+=" $word" ;;
            'dtx inspect program') command+=" $word" ;;
            'dtx inspect shapes') command+=" $word" ;;
            'dtx inspect names') command+=" $word" ;;
            'dtx inspect ops') command+=" $word" ;;
        esac
    done
    case $command in
        'dtx') words='example expand plan init explain check diff validate run bench gather worker schema inspect' paths='' options='--version --debug -h --help' ;;
        'dtx example') words='' paths='yes' options='--debug -h --help' ;;
        'dtx expand') words='' paths='yes' options='--mesh --stages --micro-batches --spec --signature --shape --sample --fetch --tags --op-library --import -o --out --force --device-type --processes --compile --validate --no-validate --inputs --allow-unsafe-ops --auto --devices --max-device-memory --max-device-weights --flops --bandwidth --latency --time-limit --debug -h --help' ;;
        'dtx plan') words='' paths='yes' options='--mesh --stages --micro-batches --spec --signature --shape --sample --fetch --tags --op-library --import --devices --max-device-memory --max-device-weights --flops --bandwidth --latency --time-limit -o --out --force --debug -h --help' ;;
        'dtx init') words='' paths='yes' options='--mesh --stages --micro-batches --signature --shape --sample --fetch --tags --op-library --import --inputs --allow-unsafe-ops --debug -h --help' ;;
        'dtx explain') words='' paths='yes' options='--mesh --stages --micro-batches --spec --signature --shape --sample --fetch --tags --op-library --import --all --json --debug -h --help' ;;
        'dtx check') words='' paths='yes' options='--mesh --stages --micro-batches --spec --signature --shape --sample --fetch --tags --op-library --import --baseline --update --format --debug -h --help' ;;
        'dtx diff') words='' paths='yes' options='--json --debug -h --help' ;;
        'dtx validate') words='' paths='yes' options='--model --inputs --steps --tolerance --json --allow-unsafe-ops --workers --cluster --trust-network --timeout --op-library --import --debug -h --help' ;;
        'dtx run') words='' paths='yes' options='--inputs --outputs --signature --steps --save-state --force --allow-unsafe-ops --workers --cluster --trust-network --timeout --op-library --import --debug -h --help' ;;
        'dtx bench') words='' paths='yes' options='--model --inputs --signature --seconds --json --allow-unsafe-ops --op-library --import --debug -h --help' ;;
        'dtx gather') words='' paths='yes' options='-o --out --model --state --force --debug -h --help' ;;
        'dtx worker') words='' paths='' options='--cluster --task --devices --trust-network --stop-with-stdin --no-tf32 --op-library --import --debug -h --help' ;;
        'dtx schema') words='spec report baseline' paths='' options='--debug -h --help' ;;
        'dtx inspect') words='layouts collectives costs program shapes names ops' paths='' options='--debug -h --help' ;;
        'dtx inspect layouts') words='' paths='yes' options='--mesh --stages --micro-batches --spec --signature --shape --sample --fetch --tags --op-library --import --match --all --json --debug -h --help' ;;
        'dtx inspect collectives') words='' paths='yes' options='--mesh --stages --micro-batches --spec --signature --shape --sample --fetch --tags --op-library --import --all --json --debug -h --help' ;;
        'dtx inspect costs') words='' paths='yes' options='--mesh --stages --micro-batches --spec --signature --shape --sample --fetch --tags --op-library --import --json --debug -h --help' ;;
        'dtx inspect program') words='' paths='yes' options='--mesh --stages --micro-batches --spec --signature --shape --sample --fetch --tags --op-library --import --match --debug -h --help' ;;
        'dtx inspect shapes') words='' paths='yes' options='--stages --micro-batches --spec --signature --shape --fetch --tags --op-library --import --annotate --match --all --json --debug -h --help' ;;
        'dtx inspect names') words='' paths='yes' options='--stages --micro-batches --signature --fetch --tags --op-library --import --match --json --debug -h --help' ;;
        'dtx inspect ops') words='' paths='yes' options='--stages --micro-batches --signature --fetch --tags --op-library --import --shape-only --json --debug -h --help' ;;
    esac
    case "$command $previous" in
        'dtx expand --mesh' | 'dtx expand --stages' | 'dtx expand --micro-batches' | 'dtx expand --signature' | 'dtx expand --shape' | 'dtx expand --sample' | 'dtx expand --fetch' | 'dtx expand --tags' | 'dtx expand --import' | 'dtx expand --processes' | 'dtx expand --devices' | 'dtx expand --max-device-memory' | 'dtx expand --max-device-weights' | 'dtx expand --flops' | 'dtx expand --bandwidth' | 'dtx expand --latency' | 'dtx expand --time-limit') words='' paths='' ;;
        'dtx expand --spec' | 'dtx expand --op-library' | 'dtx expand -o' | 'dtx expand --out' | 'dtx expand --inputs') words='' paths='yes' ;;
        'dtx expand --device-type') words='cpu gpu' paths='' ;;
        'dtx expand --compile') words='auto on off' paths='' ;;
        'dtx plan --mesh' | 'dtx plan --stages' | 'dtx plan --micro-batches' | 'dtx plan --signature' | 'dtx plan --shape' | 'dtx plan --sample' | 'dtx plan --fetch' | 'dtx plan --tags' | 'dtx plan --import' | 'dtx plan --devices' | 'dtx plan --max-device-memory' | 'dtx plan --max-device-weights' | 'dtx plan --flops' | 'dtx plan --bandwidth' | 'dtx plan --latency' | 'dtx plan --time-limit') words='' paths='' ;;
        'dtx plan --spec' | 'dtx plan --op-library' | 'dtx plan -o' | 'dtx plan --out') words='' paths='yes' ;;
        'dtx init --mesh' | 'dtx init --stages' | 'dtx init --micro-batches' | 'dtx init --signature' | 'dtx init --shape' | 'dtx init --sample' | 'dtx init --fetch' | 'dtx init --tags' | 'dtx init --import') words='' paths='' ;;
        'dtx init --op-library' | 'dtx init --inputs') words='' paths='yes' ;;
        'dtx explain --mesh' | 'dtx explain --stages' | 'dtx explain --micro-batches' | 'dtx explain --signature' | 'dtx explain --shape' | 'dtx explain --sample' | 'dtx explain --fetch' | 'dtx explain --tags' | 'dtx explain --import') words='' paths='' ;;
        'dtx explain --spec' | 'dtx explain --op-library') words='' paths='yes' ;;
        'dtx check --mesh' | 'dtx check --stages' | 'dtx check --micro-batches' | 'dtx check --signature' | 'dtx check --shape' | 'dtx check --sample' | 'dtx check --fetch' | 'dtx check --tags' | 'dtx check --import') words='' paths='' ;;
        'dtx check --spec' | 'dtx check --op-library' | 'dtx check --baseline') words='' paths='yes' ;;
        'dtx check --format') words='text json github junit markdown' paths='' ;;
        'dtx validate --model' | 'dtx validate --inputs' | 'dtx validate --cluster' | 'dtx validate --op-library') words='' paths='yes' ;;
        'dtx validate --steps' | 'dtx validate --tolerance' | 'dtx validate --workers' | 'dtx validate --timeout' | 'dtx validate --import') words='' paths='' ;;
        'dtx run --inputs' | 'dtx run --outputs' | 'dtx run --save-state' | 'dtx run --cluster' | 'dtx run --op-library') words='' paths='yes' ;;
        'dtx run --signature' | 'dtx run --steps' | 'dtx run --workers' | 'dtx run --timeout' | 'dtx run --import') words='' paths='' ;;
        'dtx bench --model' | 'dtx bench --inputs' | 'dtx bench --op-library') words='' paths='yes' ;;
        'dtx bench --signature' | 'dtx bench --seconds' | 'dtx bench --import') words='' paths='' ;;
        'dtx gather -o' | 'dtx gather --out' | 'dtx gather --model' | 'dtx gather --state') words='' paths='yes' ;;
        'dtx worker --cluster' | 'dtx worker --op-library') words='' paths='yes' ;;
        'dtx worker --task' | 'dtx worker --devices' | 'dtx worker --import') words='' paths='' ;;
        'dtx inspect layouts --mesh' | 'dtx inspect layouts --stages' | 'dtx inspect layouts --micro-batches' | 'dtx inspect layouts --signature' | 'dtx inspect layouts --shape' | 'dtx inspect layouts --sample' | 'dtx inspect layouts --fetch' | 'dtx inspect layouts --tags' | 'dtx inspect layouts --import' | 'dtx inspect layouts --match') words='' paths='' ;;
        'dtx inspect layouts --spec' | 'dtx inspect layouts --op-library') words='' paths='yes' ;;
        'dtx inspect collectives --mesh' | 'dtx inspect collectives --stages' | 'dtx inspect collectives --micro-batches' | 'dtx inspect collectives --signature' | 'dtx inspect collectives --shape' | 'dtx inspect collectives --sample' | 'dtx inspect collectives --fetch' | 'dtx inspect collectives --tags' | 'dtx inspect collectives --import') words='' paths='' ;;
        'dtx inspect collectives --spec' | 'dtx inspect collectives --op-library') words='' paths='yes' ;;
        'dtx inspect costs --mesh' | 'dtx inspect costs --stages' | 'dtx inspect costs --micro-batches' | 'dtx inspect costs --signature' | 'dtx inspect costs --shape' | 'dtx inspect costs --sample' | 'dtx inspect costs --fetch' | 'dtx inspect costs --tags' | 'dtx inspect costs --import') words='' paths='' ;;
        'dtx inspect costs --spec' | 'dtx inspect costs --op-library') words='' paths='yes' ;;
        'dtx inspect program --mesh' | 'dtx inspect program --stages' | 'dtx inspect program --micro-batches' | 'dtx inspect program --signature' | 'dtx inspect program --shape' | 'dtx inspect program --sample' | 'dtx inspect program --fetch' | 'dtx inspect program --tags' | 'dtx inspect program --import' | 'dtx inspect program --match') words='' paths='' ;;
        'dtx inspect program --spec' | 'dtx inspect program --op-library') words='' paths='yes' ;;
        'dtx inspect shapes --stages' | 'dtx inspect shapes --micro-batches' | 'dtx inspect shapes --signature' | 'dtx inspect shapes --shape' | 'dtx inspect shapes --fetch' | 'dtx inspect shapes --tags' | 'dtx inspect shapes --import' | 'dtx inspect shapes --match') words='' paths='' ;;
        'dtx inspect shapes --spec' | 'dtx inspect shapes --op-library' | 'dtx inspect shapes --annotate') words='' paths='yes' ;;
        'dtx inspect names --stages' | 'dtx inspect names --micro-batches' | 'dtx inspect names --signature' | 'dtx inspect names --fetch' | 'dtx inspect names --tags' | 'dtx inspect names --import' | 'dtx inspect names --match') words='' paths='' ;;
        'dtx inspect names --op-library') words='' paths='yes' ;;
        'dtx inspect ops --stages' | 'dtx inspect ops --micro-batches' | 'dtx inspect ops --signature' | 'dtx inspect ops --fetch' | 'dtx inspect ops --tags' | 'dtx inspect ops --import') words='' paths='' ;;
        'dtx inspect ops --op-library') words='' paths='yes' ;;
        *) [[ $current == -* ]] && words=$options paths= ;;
    esac
    COMPREPLY=()
    while IFS= read -r word; do COMPREPLY+=("$word"); done < <(compgen -W "$words" -- "$current")
    [[ $paths ]] && compopt -o default 2>/dev/null
    return 0
}

complete -F _dtx dtx
