# shellcheck shell=bash
# What the set-up scripts share.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/eagle-train
export PIP_DISABLE_PIP_VERSION_CHECK=1

find_python() {
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2> /dev/null; then
            echo "$python"
            return
        fi
    done
    echo "error: eagle-train needs Python 3.11 or later. Install it, or name it in PYTHON." >&2
    return 2
}

# new_environment FOLDER [cpu]: a virtual environment with torch. Without a GPU it avoids torch's default
# build, which brings several GB of CUDA.
new_environment() {
    local pip=$1/bin/pip python
    if [[ ! -x $pip ]]; then
        python=$(find_python)
        "$python" -m venv "$1"
    fi
    if [[ $(uname) == Linux ]] && { [[ -n ${2:-} ]] || ! nvidia-smi &> /dev/null; }; then
        "$pip" install --quiet 'torch==2.13.0+cpu' 2> /dev/null ||
            "$pip" install --quiet --retries 1 'torch==2.13.0+cpu' --extra-index-url https://download.pytorch.org/whl/cpu ||
            "$pip" install --quiet 'torch==2.13.0'
    fi
}
