//! `gpucloudd restore` and `gpucloudd admin-token`.

use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpucloud_client::DEFAULT_PORT;
use gpucloud_common::{backup, ids, invalid};
use gpucloud_controlplane::Config;
use gpucloud_controlplane::genesis::Past;

use crate::data_dir::DataDir;

const TOKEN_PATIENCE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Restore {
    /// What `gcloudctl backup` wrote
    #[arg(required_unless_present = "from_own_store")]
    file: Option<PathBuf>,
    /// In place of a file, take the state of the controller in --data-dir, the last one left
    #[arg(long, conflicts_with_all = ["file", "passphrase_file"])]
    from_own_store: bool,
    /// The new controller's directory [default: ~/.local/share/gpucloud]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A file with the backup's passphrase [default: $GPUCLOUD_BACKUP_PASSPHRASE, or ask]
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    /// The new controller's name [default: made up]
    #[arg(long)]
    name: Option<String>,
    /// Replace the controller that is in --data-dir; its files are set aside, not deleted
    #[arg(long)]
    force: bool,
    /// Let the API tokens in it work again, although some may have been revoked since
    #[arg(long)]
    keep_tokens: bool,
}

pub async fn restore(args: Restore) -> Result<()> {
    let dir = DataDir::at(args.data_dir)?;
    let (home, shown) = (dir.home(), dir.path().display());
    args.name.as_deref().map(|name| ids::check_name("controller", name)).transpose()?;
    // Its first start puts its real address in the place of this one.
    let (config, name) = (Config::new(format!("127.0.0.1:{DEFAULT_PORT}")), args.name.unwrap_or_default());
    let past = Past::Outdated { keeps_tokens: args.keep_tokens };
    let report = match args.file {
        Some(path) => {
            ensure!(args.force || !home.is_occupied(), invalid!("{shown} has a controller; add --force to replace it"));
            let unusable = |cause: &dyn std::fmt::Display| invalid!("cannot restore {}: {cause}", path.display());
            let file = BufReader::new(File::open(&path).map_err(|error| unusable(&error))?);
            let pieces = backup::read(file, || backup::passphrase(args.passphrase_file.as_deref(), false));
            let pieces = pieces.map_err(|cause| unusable(&cause))?;
            let _lock = dir.lock().await?;
            home.restore(&config, &name, pieces, past)
                .await
                .with_context(|| format!("cannot restore {}", path.display()))?
        }
        None => {
            ensure!(home.is_occupied(), invalid!("{shown} has no controller"));
            let _lock = dir.lock().await?;
            home.restore_own_store(&config, &name, past).await?
        }
    };
    let tokens = match args.keep_tokens {
        true => "Its API tokens work again, also those that have been revoked since".to_owned(),
        false => format!("All API tokens are void, except the new one in {}", dir.admin_config().display()),
    };
    eprintln!(
        "{report}\n\n{tokens}. Remove the users, SSH keys and hosts that have left since, and enter the later payments again. \
         Then run `gcloudctl confirm-restore`. Until then no VM is stopped for lack of funds, no timer deletes anything, and no \
         running VM gets another SSH key.\n"
    );
    eprintln!(
        "Restored, as the cloud's only controller. Make sure that the old controllers are off, then start this one:\n  \
         gpucloudd {} --data-dir {shown}\n\
         Hosts come back by themselves if it has an old controller's address. If not, start each with --join and a new \
         token.",
        if dir.membership().exists() { "up" } else { "controller" }
    );
    Ok(())
}

#[derive(clap::Args)]
pub struct AdminToken {
    /// The controller's directory [default: ~/.local/share/gpucloud]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Also make the operator's other tokens stop working
    #[arg(long)]
    revoke_others: bool,
}

pub async fn admin_token(args: AdminToken) -> Result<()> {
    let dir = DataDir::at(args.data_dir)?;
    let home = dir.home();
    ensure!(
        home.is_occupied(),
        invalid!("{} has no controller; run this on a controller's machine", dir.path().display())
    );
    let token = home.request_operator_token(args.revoke_others)?;
    let give_up = Instant::now() + TOKEN_PATIENCE;
    while home.has_new_token() {
        if dir.try_lock()?.is_ok() {
            eprintln!("The controller is not running. The token works once it has started.");
            break;
        }
        ensure!(
            Instant::now() < give_up,
            "the controller has no quorum. The new token in {} works once it has one",
            dir.admin_config().display()
        );
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    eprintln!("It is also in {}.", dir.admin_config().display());
    println!("{}", token.reveal());
    Ok(())
}
