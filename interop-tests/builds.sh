# shellcheck shell=bash
# Builds what the tests run, all with the same features, so that no crate is compiled twice.

workspace=(--locked --workspace --exclude lazaret-rust-client)

# built KIND NAME builds a bin, test or example, and prints its path.
built() {
    # Asking for an example turns on the features that tests add.
    cargo build "${workspace[@]}" --example prepare "--$1" "$2" --message-format json-render-diagnostics |
        sed -n "/\"name\":\"$2\"/"'s/.*"executable":"\([^"]*\)".*/\1/p'
}
