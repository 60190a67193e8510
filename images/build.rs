//! Makes Cargo rebuild this crate when a recipe changes, since the recipes are embedded in it.

fn main() {
    // include_dir! does not notice added files.
    println!("cargo::rerun-if-changed=recipes");
}
