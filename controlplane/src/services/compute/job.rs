//! `JobService`: commands that get their own VMs, and give the GPUs back when they end.
//!
//! A job is a record over ordinary VMs. Quotas, the queue, preemption and moves therefore need nothing new for jobs,
//! and a job's working directory is simply its VM's disk.

use futures_util::stream::{self, BoxStream, StreamExt};
use gpucloud_api::link::open::Target;
use gpucloud_api::link::{Blob, JobOrder, Open};
use gpucloud_api::timestamp;
use gpucloud_api::v1::image::Source;
use gpucloud_api::v1::job::State as JobState;
use gpucloud_api::v1::job_service_server::JobService;
use gpucloud_api::v1::vm::{OnPreempt, State as VmState};
use gpucloud_api::v1::*;
use gpucloud_common::ids::{JobId, VmId};
use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, invalid};
use gpucloud_planner::placement::PlacementRequest;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{self as records, JobNode, State};
use prost::Message;
use tonic::{Request, Response, Status};

use super::vm_view::vm_view;
use crate::hosts::links::require_host;
use crate::services::Api;
use crate::services::request::{Call, Reply, name_or_generated, paginate};

#[tonic::async_trait]
impl JobService for Api {
    type ReadJobLogStream = BoxStream<'static, Result<JobOutput, Status>>;

    async fn create_job(&self, request: Request<CreateJobRequest>) -> Reply<Job> {
        let call = Call::new(request)?;
        let id = call.place(|| call.new_job()).await?;
        call.reply_with_job(&id)
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Reply<Job> {
        let call = Call::new(request)?;
        call.reply_with_job(&call.message.job)
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        let call = Call::new(request)?;
        call.reply(|state| {
            let list_from =
                |first: &str| state.compute.jobs.in_scope(call.tenant_id(), first).map(|job| job_view(state, job));
            let (jobs, next_page_token) = paginate(&call.message.page, list_from, |job| job.name.clone());
            Ok(ListJobsResponse { jobs, next_page_token })
        })
    }

    async fn cancel_job(&self, request: Request<CancelJobRequest>) -> Reply<Job> {
        let call = Call::new(request)?;
        let id = call
            .commit(|state| {
                let job = call.find_owned_job(state, &call.message.job)?;
                Ok(Action::CancelJob(job.id.to_string()))
            })
            .await?;
        call.reply_with_job(&id)
    }

    async fn delete_job(&self, request: Request<DeleteJobRequest>) -> Reply<DeleteJobResponse> {
        let call = Call::new(request)?;
        let id = call
            .commit(|state| {
                let job = call.find_owned_job(state, &call.message.job)?;
                Ok(Action::DeleteJob(job.id.to_string()))
            })
            .await?;
        Ok(Response::new(DeleteJobResponse { id }))
    }

    async fn read_job_log(&self, request: Request<ReadJobLogRequest>) -> Reply<Self::ReadJobLogStream> {
        let call = Call::new(request)?;
        let ReadJobLogRequest { job, node, offset, follow, tail_bytes } = &call.message;
        let (vm, has_ended) = call.try_read(|state| {
            let job = state.compute.jobs.find(call.tenant_id(), job)?;
            let vm = find_node_with_log(state, job, *node)?;
            Ok((vm.clone(), job.end_time_ms.is_some()))
        })?;
        if !vm.has_disk() {
            return Ok(Response::new(stream::empty().boxed()));
        }
        let target = if *follow && !has_ended { Target::FollowJobLog } else { Target::JobLog };
        let open = Open {
            vm_id: vm.id.to_string(),
            target: target.into(),
            offset: *offset,
            tail_bytes: *tail_bytes,
            ..Open::default()
        };
        let chunks = call.leader.links.open_read_stream(require_host(vm.host_id())?, open).await?;
        Ok(Response::new(chunks.map(decode_output).boxed()))
    }
}

impl Call<CreateJobRequest> {
    /// Checks the request, and makes the job's record and its VMs for the placement loop.
    fn new_job(&self) -> Result<PlacementRequest, Status> {
        let request = &self.message;
        check_job_request(request)?;
        let workdir = self.find_workdir()?;
        let entropy = self.leader.entropy();
        let id = JobId::from_entropy(entropy);
        let vm_request = request.vm.clone().unwrap_or_default();
        let name = name_or_generated("job", &vm_request.name, "job", entropy)?;

        let suspends = vm_request.on_preempt() == OnPreempt::Suspend;
        if suspends && request.count > 1 {
            return Err(Status::invalid_argument("only a job with one node can be suspended; leave --on-preempt out"));
        }
        if vm_request.suspends_when_idle {
            return Err(Status::invalid_argument("an idle job is never suspended; leave --on-idle out"));
        }
        // A job always waits in the queue, and the job itself decides what happens after a preemption.
        let vm_request = CreateVmRequest {
            name: name.clone(),
            queue: true,
            on_preempt: if suspends { OnPreempt::Suspend } else { OnPreempt::Unspecified }.into(),
            ..vm_request
        };
        let mut template = self.new_vm(&vm_request)?;
        template.job =
            Some(JobNode { job_id: id.clone(), needs_docker: !request.container.is_empty(), ..JobNode::default() });
        let gpu = template.spec.gpu().clone();
        let spot = template.spec.spot;
        let nodes = self.copy_vm(template, request.count)?;

        let env: String = request.env.iter().map(|variable| format!("{variable}\0")).collect();
        let order = JobOrder {
            command: request.command.clone(),
            env: self.seal(env.as_bytes())?,
            container: request.container.clone(),
            workdir,
            run: 1,
            ..JobOrder::default()
        };
        let job = records::Job {
            id,
            name,
            tenant_id: self.tenant_id().clone(),
            vm_ids: nodes.iter().map(|node| node.id.clone()).collect(),
            order,
            gpu,
            spot,
            ..records::Job::default()
        };
        Ok(PlacementRequest::CreateJob(Box::new(job), nodes))
    }

    /// Finds the uploaded working directory, if the request has a ticket for one.
    fn find_workdir(&self) -> Result<Option<Blob>, Status> {
        if self.message.workdir_ticket.is_empty() {
            return Ok(None);
        }
        let upload = self.redeem_ticket(&self.message.workdir_ticket)?;
        if upload.source() != Source::Unspecified {
            return Err(Status::invalid_argument(
                "the ticket is not that of a working directory; upload the directory with the kind WORKDIR",
            ));
        }
        Ok(upload.root)
    }
}

fn check_job_request(request: &CreateJobRequest) -> Result<(), Invalid> {
    let CreateJobRequest { vm, command, env, container, .. } = request;
    if vm.as_ref().is_some_and(|vm| !vm.cluster.is_empty()) {
        return Err(invalid!("a job's nodes cannot join a cluster; leave the cluster out"));
    }
    if command.first().is_none_or(String::is_empty) && container.is_empty() {
        return Err(invalid!("a job needs a command, as in `gcloudctl job run --gpu any -- python train.py`"));
    }
    if command.iter().chain(env).any(|text| text.contains('\0')) {
        return Err(invalid!("an argument or a variable cannot hold a zero byte"));
    }
    // The message gives only the variable's position, because its text may be a secret.
    let has_name = |variable: &String| variable.split_once('=').is_some_and(|(name, _)| !name.is_empty());
    if let Some(position) = env.iter().position(|variable| !has_name(variable)) {
        return Err(invalid!("variable number {} is not written as NAME=VALUE", position + 1));
    }
    if container.starts_with('-') || !container.chars().all(|character| character.is_ascii_graphic()) {
        return Err(invalid!("{} is not the name of a container image", quoted(container)));
    }
    Ok(())
}

/// Finds the job's VM of that rank, if its log can be read now.
fn find_node_with_log<'a>(state: &'a State, job: &records::Job, rank: u32) -> Result<&'a records::Vm, Status> {
    let Some(vm_id) = job.vm_ids.get(rank as usize) else {
        let last_rank = job.vm_ids.len().saturating_sub(1);
        return Err(invalid!("the job has no such node; its nodes' ranks are from 0 to {last_rank}").into());
    };
    let vm = state.compute.vms.require(vm_id)?;
    if state.move_task_of(vm_id).is_some() {
        return Err(Status::failed_precondition("the job's log is moving to another host; try again shortly"));
    }
    Ok(vm)
}

fn decode_output(chunk: Result<Chunk, Status>) -> Result<JobOutput, Status> {
    let output = chunk.ok().and_then(|chunk| JobOutput::decode(chunk.data.as_slice()).ok());
    output.ok_or_else(|| Status::unavailable("the connection to the job's host broke off; try again"))
}

impl<T> Call<T> {
    fn find_owned_job<'a>(&self, state: &'a State, name: &str) -> Result<&'a records::Job, Status> {
        let job = state.compute.jobs.find(self.tenant_id(), name)?;
        self.caller.check_owns(state, &state.compute.owned_job(job))?;
        Ok(job)
    }

    fn reply_with_job(&self, name: &str) -> Reply<Job> {
        self.reply(|state| Ok(job_view(state, state.compute.jobs.find(self.tenant_id(), name)?)))
    }
}

fn job_view(state: &State, job: &records::Job) -> Job {
    let nodes: Vec<_> = state.compute.nodes_of(job).map(|node| vm_view(state, node)).collect();
    let (shown_state, reason) = state_and_reason(job, &nodes);
    // A node that has been deleted keeps its place in the list, with an empty name, so that the ranks stay right.
    let node_name = |id: &VmId| state.compute.vms.name_of(id).to_owned();
    let warnings =
        nodes.iter().flat_map(|node| node.warnings.iter().map(|warning| format!("{}: {warning}", node.name)));
    Job {
        id: job.id.to_string(),
        name: job.name.clone(),
        state: shown_state.into(),
        reason: reason.to_owned(),
        exit_code: job.exit_code,
        command: job.order.command.clone(),
        container: job.order.container.clone(),
        nodes: job.vm_ids.iter().map(node_name).collect(),
        run: job.order.run,
        gpu_request: Some(job.gpu.clone()),
        spot: job.spot,
        tenant: state.access.tenant_name(&job.tenant_id),
        owner: state.access.owner_name(&state.compute.owned_job(job)),
        create_time: Some(timestamp(job.create_time_ms)),
        end_time: job.end_time_ms.map(timestamp),
        expire_time: job.expire_time_ms().map(timestamp),
        warnings: warnings.collect(),
        simulated: nodes.iter().any(|node| node.simulated),
    }
}

/// Until a job has an outcome, the node that is least far along gives the job its state and its reason.
fn state_and_reason<'a>(job: &'a records::Job, nodes: &'a [Vm]) -> (JobState, &'a str) {
    if job.end_time_ms.is_some() {
        return (job.outcome.unwrap_or_default(), &job.reason);
    }
    if job.has_outcome() || job.is_retrying {
        return (JobState::Stopping, &job.reason);
    }
    let stages = [
        (VmState::Queued, JobState::Queued),
        (VmState::Starting, JobState::Starting),
        (VmState::Unknown, JobState::Running),
    ];
    for (vm_state, job_state) in stages {
        if let Some(node) = nodes.iter().find(|node| node.state() == vm_state) {
            return (job_state, &node.reason);
        }
    }
    (JobState::Running, "")
}
