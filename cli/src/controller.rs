use clap::Subcommand;
use gpucloud_api::v1::controller_service_client::ControllerServiceClient;
use gpucloud_api::v1::{Controller, ListControllersRequest, RemoveControllerRequest, StepDownRequest};
use gpucloud_api::{call, list};

use crate::error::Result;
use crate::output::{Fields, Show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// List the controllers, and which one leads
    #[command(visible_alias = "ls")]
    List,
    /// Take a controller out of the cloud and lock it out; refused if that would break the quorum
    #[command(visible_alias = "rm")]
    Remove { controller: String },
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
        Command::Remove { controller } => {
            output.confirm(&format!("remove the controller {controller} from the cloud"))?;
            let request = RemoveControllerRequest { controller };
            output.json_or(&call!(client, ControllerServiceClient.remove_controller, request).await?, || Ok(()))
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
