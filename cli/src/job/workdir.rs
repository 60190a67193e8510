//! Packs the directory of `job run --workdir` into a tar file. Files that git would ignore are left out, and are
//! listed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use gpucloud_api::images::{MAX_WORKDIR_MIB, bytes_to_mib};
use gpucloud_common::text::printable;
use gpucloud_common::units::format_mib;
use gpucloud_common::{Invalid, invalid};

use super::git;
use crate::error::Result;

/// At most this many ignored paths are listed.
const MAX_LISTED_PATHS: usize = 20;
/// Each entry adds about this much to the archive.
const HEADER_BYTES: u64 = 1024;

#[derive(Default)]
struct Selection {
    /// The relative paths to pack. A directory sorts before its contents.
    included: BTreeSet<PathBuf>,
    /// The relative paths that are left out, the shallowest first.
    ignored: Vec<String>,
    bytes: u64,
}

/// A directory that has yet to be read.
struct Pending {
    path: PathBuf,
    /// Whether git's answer about a directory further up holds for this directory too.
    is_answered: bool,
}

/// Returns the ignored paths under a directory, or `None` if git need not be asked at this directory.
fn ask_git(directory: &Pending, is_root: bool) -> std::result::Result<Option<Vec<PathBuf>>, Invalid> {
    let path = &directory.path;
    // The rules of a .gitignore in UTF-16 would silently match nothing.
    let rules = path.join(".gitignore");
    let mut start = [0; 2];
    let has_rules = rules.is_file() && File::open(&rules).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    if [[0xff, 0xfe], [0xfe, 0xff]].contains(&start) {
        return Err(invalid!("{} is in UTF-16, which git does not read; save it as UTF-8", rules.display()));
    }
    if git::is_repository(path) || (is_root && git::is_inside_repository(path)) {
        git::ignored_in_repository(path).map(Some)
    } else if has_rules && !directory.is_answered {
        git::ignored_outside_repository(path).map(Some)
    } else {
        Ok(None)
    }
}

fn select_files(root: &Path) -> std::result::Result<Selection, Invalid> {
    let mut selection = Selection::default();
    let mut ignored_paths = BTreeSet::new();
    let mut pending = vec![Pending { path: root.to_owned(), is_answered: false }];
    while let Some(directory) = pending.pop() {
        let answer = ask_git(&directory, directory.path == root)?;
        let is_answered = directory.is_answered || answer.is_some();
        ignored_paths.extend(answer.into_iter().flatten());
        let unreadable = |error| invalid!("--workdir: cannot read {}: {error}", directory.path.display());
        for entry in fs::read_dir(&directory.path).map_err(unreadable)? {
            let path = entry.map_err(unreadable)?.path();
            if path.ends_with(".git") {
                continue;
            }
            let relative = path.strip_prefix(root).expect("the walk stays under its root").to_owned();
            if ignored_paths.contains(&path) {
                selection.ignored.push(format!("{}{}", relative.display(), if path.is_dir() { "/" } else { "" }));
                continue;
            }
            let metadata = path.symlink_metadata().map_err(unreadable)?;
            selection.bytes += HEADER_BYTES + if metadata.is_file() { metadata.len() } else { 0 };
            if bytes_to_mib(selection.bytes) > MAX_WORKDIR_MIB {
                return Err(invalid!(
                    "--workdir has more than {}, counting up to {}; list large data in .gitignore, and mount it with \
                     --share",
                    format_mib(MAX_WORKDIR_MIB),
                    path.display()
                ));
            }
            selection.included.insert(relative);
            if metadata.is_dir() {
                pending.push(Pending { path, is_answered });
            }
        }
    }
    selection.ignored.sort_by_key(|name| (name.trim_end_matches('/').matches('/').count(), name.clone()));
    Ok(selection)
}

fn append_entry(archive: &mut tar::Builder<File>, path: &Path, name: &Path) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    if metadata.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)
    } else if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())
    } else if metadata.is_file() {
        // The content must be exactly as long as the header says, even if the file is being written to.
        archive.append_data(&mut header, name, File::open(path)?.chain(io::repeat(0)).take(metadata.len()))
    } else {
        eprintln!("warning: {} is not a plain file, and is left out", printable(&name.to_string_lossy()));
        Ok(())
    }
}

pub fn pack(directory: &Path) -> Result<File> {
    let root = fs::canonicalize(directory).ok().filter(|root| root.is_dir());
    let root = root.ok_or_else(|| invalid!("--workdir: {} is not a directory", directory.display()))?;
    let Selection { included, ignored, bytes } = select_files(&root)?;
    let mut archive = tar::Builder::new(tempfile::tempfile()?);
    for name in &included {
        append_entry(&mut archive, &root.join(name), name)
            .map_err(|error| invalid!("cannot pack {}: {error}", name.display()))?;
    }
    eprintln!("Uploading {} files and directories, {}.", included.len(), format_mib(bytes_to_mib(bytes)));
    if !ignored.is_empty() {
        let unlisted = ignored.len().saturating_sub(MAX_LISTED_PATHS);
        let mut names: Vec<_> = ignored.into_iter().take(MAX_LISTED_PATHS).collect();
        if unlisted > 0 {
            names.push(format!("and {unlisted} more"));
        }
        eprintln!("Left out by .gitignore: {}", printable(&names.join(", ")));
    }
    let mut file = archive.into_inner()?;
    file.rewind()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_count_from_the_repository_down_and_in_any_line_ends() {
        let home = tempfile::tempdir().unwrap();
        let write = |name: &str, content: &[u8]| {
            fs::create_dir_all(home.path().join(name).parent().unwrap()).unwrap();
            fs::write(home.path().join(name), content).unwrap();
        };
        write(".gitignore", b"*.py\n");
        write("project/.gitignore", b"\xef\xbb\xbfdata/\r\n*.log\r\n!keep.log\r\n");
        for name in ["a.py", "data/x", "sub/keep.log", "sub/b.log", ".env"] {
            write(&format!("project/{name}"), b"");
        }
        let ignored = |name: &str| select_files(&home.path().join(name)).map(|selection| selection.ignored.join(" "));
        assert_eq!(ignored("project").unwrap(), "data/ sub/b.log");
        let git = |directory: &str, arguments: &str| {
            let mut git = std::process::Command::new("git");
            assert!(
                git.current_dir(home.path().join(directory)).args(arguments.split(' ')).status().unwrap().success()
            );
        };
        git("project", "init -q");
        assert_eq!([ignored("project").unwrap(), ignored("project/sub").unwrap()], ["data/ sub/b.log", "b.log"]);
        assert_eq!(select_files(&home.path().join("project")).unwrap().included.len(), 5);
        assert_eq!(ignored("project/data").unwrap(), "", "a directory that is named is uploaded");

        // A tracked file is not ignored, a directory stays for its ignored files, and an inner repository has its own
        // rules.
        for name in ["data/tracked", "logs/a.log", "inner/a.log", "inner/a.o"] {
            write(&format!("project/{name}"), b"");
        }
        git("project", "add -f data/tracked");
        git("project/inner", "init -q");
        write("project/inner/.git/info/exclude", b"*.o");
        assert_eq!(ignored("project").unwrap(), "data/x inner/a.o logs/a.log sub/b.log");

        write("project/.gitignore", b"\xff\xfed\0a\0t\0a\0");
        assert!(ignored("project").unwrap_err().0.contains("UTF-8"));
        write("project/.gitignore", b"");
        File::create(home.path().join("project/data/x")).unwrap().set_len(3 << 30).unwrap();
        assert!(ignored("project").unwrap_err().0.contains("more than 2"));
    }
}
