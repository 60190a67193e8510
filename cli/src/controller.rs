use clap::Subcommand;
use gpucloud_api::v1::controller_service_client::ControllerServiceClient;
use gpucloud_api::v1::{
    Controller, ListControllersRequest, RemoveControllerRequest, RotateKeysRequest, StepDownRequest,
};
use gpucloud_client::{call, list};

use crate::error::Result;
use crate::output::{Fields, Show};
use crate::session::Session;

#[derive(clap::Args)]
pub struct Rotation {
    /// Do not revoke the tokens from before this cloud could rotate its keys, although the old key gives them away
    #[arg(long)]
    keep_old_tokens: bool,
}

fn warn(warnings: &[String]) -> Result {
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    Ok(())
}

#[derive(Subcommand)]
pub enum Command {
    /// List the controllers, and which one leads
    #[command(visible_alias = "ls")]
    List,
    /// Take a controller out of the cloud, lock it out, and rotate the keys; refused if that would break the quorum
    #[command(visible_alias = "rm")]
    Remove {
        controller: String,
        #[command(flatten)]
        rotation: Rotation,
    },
    /// Replace the cloud's CA and its secrets key; hosts and tokens go on working
    RotateKeys(Rotation),
    /// Hand the lead to another controller, as before stopping the leader; no request fails
    StepDown {
        /// The one to lead [default: any that is up to date]
        #[arg(long, value_name = "CONTROLLER")]
        to: Option<String>,
    },
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::List => output.list(
            &list!(client, ControllerServiceClient.list_controllers, ListControllersRequest, controllers).await?,
            "",
        ),
        Command::Remove { controller, rotation: Rotation { keep_old_tokens } } => {
            output
                .confirm(&format!("remove the controller {controller} from the cloud, and rotate the cloud's keys"))?;
            let request = RemoveControllerRequest { controller, keep_old_tokens };
            let removed = call!(client, ControllerServiceClient.remove_controller, request).await?;
            output.json_or(&removed, || warn(&removed.warnings))
        }
        Command::RotateKeys(Rotation { keep_old_tokens }) => {
            output.confirm("rotate the cloud's keys, which ends all kubeconfigs")?;
            let rotated =
                call!(client, ControllerServiceClient.rotate_keys, RotateKeysRequest { keep_old_tokens }).await?;
            output.json_or(&rotated, || warn(&rotated.warnings))
        }
        Command::StepDown { to } => {
            let request = StepDownRequest { to: to.unwrap_or_default() };
            output.one(&call!(client, ControllerServiceClient.step_down, request).await?)
        }
    }
}

impl Show for Controller {
    fn row(&self) -> Fields {
        let role = match self {
            Self { leader: true, .. } => "leader",
            Self { voter: true, .. } => "voter",
            _ => "learner",
        };
        vec![
            ("Name", self.name.clone()),
            ("Address", self.address.clone()),
            ("Role", role.to_owned()),
            ("Reachable", if self.reachable { "yes" } else { "no" }.to_owned()),
            ("Version", self.version.clone()),
        ]
    }
}
