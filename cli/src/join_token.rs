//! `gcloudctl join-token`. A join token is the secret with which a new host or controller joins the cloud.

use std::time::Duration;

use clap::{Subcommand, ValueEnum};
use gpucloud_api::v1::join_token_service_client::JoinTokenServiceClient;
use gpucloud_api::v1::{CreateJoinTokenRequest, DeleteJoinTokenRequest, JoinToken, ListJoinTokensRequest, join_token};
use gpucloud_client::{call, list};
use gpucloud_common::units::parse_duration;

use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    /// For `gpucloudd controller --join` and `gpucloudd up --join`
    Controller,
    /// For `gpucloudd host --join`
    Host,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create and print a token with which a new machine joins the cloud
    Create {
        /// What the machine joins as
        #[arg(long)]
        role: Role,
        /// How long the token works, at most 365d [default: 1h]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
        /// Let any number of machines join with the token, instead of one
        #[arg(long)]
        reusable: bool,
        /// The pool that a host joins; a tenant's admin may name that tenant's pools [default: the operator's pool]
        #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        pool: Option<String>,
    },
    /// List the join tokens that have not expired
    #[command(visible_alias = "ls")]
    List,
    /// Revoke a join token; machines that have already joined with it stay in the cloud
    #[command(visible_alias = "rm")]
    Delete {
        /// The token's id, from `gcloudctl join-token list`
        id: String,
    },
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create { role, ttl, reusable, pool } => {
            let role = match role {
                Role::Controller => join_token::Role::Controller,
                Role::Host => join_token::Role::Host,
            };
            let ttl_s = ttl.map(|ttl| ttl.as_secs().try_into().unwrap_or(u32::MAX));
            let request = CreateJoinTokenRequest { role: role.into(), ttl_s, reusable, pool: pool.unwrap_or_default() };
            let token = call!(client, JoinTokenServiceClient.create_join_token, request).await?;
            output::print_warnings(&token.warnings);
            output.print_json_or(&token, || output::write(format!("{}\n", token.token).as_bytes()))
        }
        Command::List => {
            let tokens = list!(client, JoinTokenServiceClient.list_join_tokens, ListJoinTokensRequest, join_tokens);
            output
                .print_list(&tokens.await?, "There is no join token. Make one: gcloudctl join-token create --role host")
        }
        Command::Delete { id } => {
            output.confirm(&format!("delete the join token {id}"))?;
            let request = DeleteJoinTokenRequest { join_token: id };
            output.print_if_json(&call!(client, JoinTokenServiceClient.delete_join_token, request).await?)
        }
    }
}

impl Show for JoinToken {
    fn row(&self) -> Fields {
        vec![
            ("Id", self.id.clone()),
            ("Role", self.role().as_str_name().to_lowercase()),
            ("Uses", format!("{} of {}", self.uses, if self.reusable { "any number" } else { "1" })),
            ("Expires", output::format_time(self.expire_time)),
            ("Pool", self.pool.clone()),
        ]
    }
}
