//! Packs a job's working directory as git would see it, and says what that leaves out.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use gpucloud_api::images::{MAX_WORKDIR_MIB, whole_mib};
use gpucloud_common::text::printable;
use gpucloud_common::units::format_mib;
use gpucloud_common::{Invalid, invalid};
use ignore::WalkBuilder;

use crate::error::Result;

const MAX_NAMED: usize = 20;
/// What each entry adds to the archive, about.
const HEADER_BYTES: u64 = 1024;

struct Selection {
    /// These two are relative, and a directory comes before what is in it.
    taken: BTreeSet<PathBuf>,
    ignored: Vec<String>,
    bytes: u64,
}

fn select(root: &Path) -> std::result::Result<Selection, Invalid> {
    // Outside a repository, a .gitignore further up is some other project's.
    let is_in_repository = root.ancestors().any(|directory| directory.join(".git").exists());
    let mut walk = WalkBuilder::new(root);
    walk.standard_filters(false)
        .git_ignore(true)
        .git_exclude(true)
        .parents(is_in_repository)
        .require_git(is_in_repository);
    let (mut taken, mut directories, mut bytes) = (BTreeSet::new(), Vec::new(), 0);
    let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_owned();
    for entry in walk.filter_entry(|entry| entry.file_name() != ".git").build() {
        let entry = entry.map_err(|error| invalid!("cannot read --workdir: {error}"))?;
        if let Some(error) = entry.error() {
            return Err(invalid!("cannot use a .gitignore: {error}"));
        }
        // Its rules would match nothing, without a word.
        let rules = entry.path().join(".gitignore");
        if fs::read(&rules).is_ok_and(|bytes| bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff")) {
            return Err(invalid!("{} is in UTF-16, which git does not read either; save it as UTF-8", rules.display()));
        }
        let facts = entry.metadata().map_err(|error| invalid!("cannot read --workdir: {error}"))?;
        bytes += HEADER_BYTES + if facts.is_file() { facts.len() } else { 0 };
        if whole_mib(bytes) > MAX_WORKDIR_MIB {
            return Err(invalid!(
                "--workdir has more than {} by the time it comes to {}; name data in .gitignore, and give it with --share",
                format_mib(MAX_WORKDIR_MIB),
                entry.path().display()
            ));
        }
        directories.extend(facts.is_dir().then(|| entry.path().to_owned()));
        taken.insert(relative(entry.path()));
    }
    let all = directories.iter().flat_map(fs::read_dir).flatten().flatten().filter(|entry| entry.file_name() != ".git");
    let left = all.map(|entry| entry.path()).filter(|path| !taken.contains(&relative(path)));
    let mut ignored: Vec<_> =
        left.map(|path| format!("{}{}", relative(&path).display(), if path.is_dir() { "/" } else { "" })).collect();
    ignored.sort_by_key(|name| (name.trim_end_matches('/').matches('/').count(), name.clone()));
    taken.remove(Path::new(""));
    Ok(Selection { taken, ignored, bytes })
}

fn add(archive: &mut tar::Builder<File>, path: &Path, name: &Path) -> io::Result<()> {
    let (facts, mut header) = (path.symlink_metadata()?, tar::Header::new_gnu());
    header.set_metadata(&facts);
    match () {
        () if facts.is_symlink() => archive.append_link(&mut header, name, fs::read_link(path)?),
        () if facts.is_dir() => archive.append_data(&mut header, name, io::empty()),
        // Exactly as long as its header says, even if it is being written to.
        () if facts.is_file() => {
            archive.append_data(&mut header, name, File::open(path)?.chain(io::repeat(0)).take(facts.len()))
        }
        () => {
            eprintln!("warning: {} is not a plain file, and is left out", printable(&name.to_string_lossy()));
            Ok(())
        }
    }
}

pub fn pack(directory: &Path) -> Result<File> {
    let root = fs::canonicalize(directory).ok().filter(|root| root.is_dir());
    let root = root.ok_or_else(|| invalid!("--workdir: {} is not a directory", directory.display()))?;
    let Selection { taken, ignored, bytes } = select(&root)?;
    let mut archive = tar::Builder::new(tempfile::tempfile()?);
    for name in &taken {
        add(&mut archive, &root.join(name), name)
            .map_err(|error| invalid!("cannot pack {}: {error}", name.display()))?;
    }
    eprintln!("Uploading {} files and directories, {}.", taken.len(), format_mib(whole_mib(bytes)));
    if !ignored.is_empty() {
        let more = ignored.len().checked_sub(MAX_NAMED).filter(|more| *more > 0).map(|more| format!("and {more} more"));
        let names: Vec<_> = ignored.into_iter().take(MAX_NAMED).chain(more).collect();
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
        ["a.py", "data/x", "sub/keep.log", "sub/b.log", ".env"]
            .iter()
            .for_each(|name| write(&format!("project/{name}"), b""));
        let ignored = |name: &str| select(&home.path().join(name)).map(|it| it.ignored.join(" "));
        assert_eq!(ignored("project").unwrap(), "data/ sub/b.log");
        write("project/.git/HEAD", b"");
        assert_eq!([ignored("project").unwrap(), ignored("project/sub").unwrap()], ["data/ sub/b.log", "b.log"]);
        assert_eq!(select(&home.path().join("project")).unwrap().taken.len(), 5);

        write("project/.gitignore", b"\xff\xfed\0a\0t\0a\0");
        assert!(ignored("project").unwrap_err().0.contains("UTF-8"));
        write("project/.gitignore", b"");
        File::create(home.path().join("project/data/x")).unwrap().set_len(3 << 30).unwrap();
        assert!(ignored("project").unwrap_err().0.contains("more than 2"));
    }
}
