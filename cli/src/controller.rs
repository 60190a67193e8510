//! `gcloudctl controller`, which manages the machines that store the cloud's state.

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
pub struct RotationFlags {
    /// Keep tokens that were issued before this cloud supported key rotation, although the old key reveals them
    #[arg(long)]
    keep_old_tokens: bool,
}

fn print_warnings(warnings: &[String]) -> Result {
    for warning in warnings {
        eprintln!("warning: {warning}");
    }
    Ok(())
}

#[derive(Subcommand)]
pub enum Command {
    /// List the controllers, and show which is the leader
    #[command(visible_alias = "ls")]
    List,
    /// Remove a controller, revoke its access and rotate the cloud's keys; refused if that would break the quorum
    #[command(visible_alias = "rm")]
    Remove {
        /// The controller's name
        controller: String,
        #[command(flatten)]
        rotation: RotationFlags,
    },
    /// Replace the cloud's certificate authority and its key for secrets; hosts and tokens keep working
    RotateKeys(RotationFlags),
    /// Make another controller the leader, for example before you stop the leader; no request fails
    StepDown {
        /// The controller that becomes the leader [default: any that is up to date]
        #[arg(long, value_name = "CONTROLLER")]
        to: Option<String>,
    },
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::List => output.print_list(
            &list!(client, ControllerServiceClient.list_controllers, ListControllersRequest, controllers).await?,
            "",
        ),
        Command::Remove { controller, rotation: RotationFlags { keep_old_tokens } } => {
            output
                .confirm(&format!("remove the controller {controller} from the cloud, and rotate the cloud's keys"))?;
            let request = RemoveControllerRequest { controller, keep_old_tokens };
            let removed = call!(client, ControllerServiceClient.remove_controller, request).await?;
            output.print_json_or(&removed, || print_warnings(&removed.warnings))
        }
        Command::RotateKeys(RotationFlags { keep_old_tokens }) => {
            output.confirm("rotate the cloud's keys, after which every kubeconfig stops working")?;
            let rotated =
                call!(client, ControllerServiceClient.rotate_keys, RotateKeysRequest { keep_old_tokens }).await?;
            output.print_json_or(&rotated, || print_warnings(&rotated.warnings))
        }
        Command::StepDown { to } => {
            let request = StepDownRequest { to: to.unwrap_or_default() };
            output.print_one(&call!(client, ControllerServiceClient.step_down, request).await?)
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
