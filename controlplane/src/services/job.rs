use futures_util::stream::{self, BoxStream, StreamExt};
use gpucloud_api::link::open::Target;
use gpucloud_api::link::{JobOrder, Open};
use gpucloud_api::timestamp;
use gpucloud_api::v1::image::Source;
use gpucloud_api::v1::job::State as JobState;
use gpucloud_api::v1::job_service_server::JobService;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_api::v1::*;
use gpucloud_common::ids::JobId;
use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, invalid};
use gpucloud_planner::placement::Wish;
use gpucloud_state::store::command::Action;
use gpucloud_state::{State, store};
use prost::Message;
use tonic::{Request, Response, Status};

use super::call::{Call, Reply, name_or_made_up, paginate};
use super::{Api, vm_view};

fn view(state: &State, job: &store::Job) -> Job {
    let nodes: Vec<_> = state.nodes_of(job).map(|node| vm_view::view(state, node)).collect();
    let any =
        |wanted: VmState, shown| nodes.iter().find(|node| node.state() == wanted).map(|node| (shown, &*node.reason));
    let (job_state, reason) = match () {
        () if job.end_time_ms > 0 => (job.outcome(), &*job.reason),
        () if job.is_decided() || job.is_retrying => (JobState::Stopping, &*job.reason),
        () => any(VmState::Queued, JobState::Queued)
            .or(any(VmState::Starting, JobState::Starting))
            .or(any(VmState::Unknown, JobState::Running))
            .unwrap_or((JobState::Running, "")),
    };
    let JobOrder { command, container, run, .. } = job.order.clone().unwrap_or_default();
    let name_of = |id: &String| nodes.iter().find(|node| node.id == *id).map(|node| node.name.clone());
    Job {
        id: job.id.clone(),
        name: job.name.clone(),
        state: job_state.into(),
        reason: reason.to_owned(),
        exit_code: job.exit_code,
        command,
        container,
        nodes: job.vm_ids.iter().map(|id| name_of(id).unwrap_or_default()).collect(),
        run,
        gpu_request: job.gpu.clone(),
        spot: job.spot,
        tenant: state.tenant_name(&job.tenant_id),
        owner: state.owner_name(&state.owned_job(job)),
        create_time: Some(timestamp(job.create_time_ms)),
        end_time: gpucloud_api::timestamp_if_set(job.end_time_ms),
        expire_time: job.expire_time_ms().map(timestamp),
        warnings: nodes
            .iter()
            .flat_map(|node| node.warnings.iter().map(|text| format!("{}: {text}", node.name)))
            .collect(),
        simulated: nodes.iter().any(|node| node.simulated),
    }
}

fn check(CreateJobRequest { vm, command, env, container, .. }: &CreateJobRequest) -> Result<(), Invalid> {
    if vm.as_ref().is_some_and(|vm| !vm.cluster.is_empty()) {
        return Err(invalid!("a job's nodes cannot join a cluster"));
    }
    if command.first().is_none_or(String::is_empty) && container.is_empty() {
        return Err(invalid!("a job needs a command, as in `gcloudctl job run --gpu any -- python train.py`"));
    }
    if command.iter().chain(env).any(|text| text.contains('\0')) {
        return Err(invalid!("an argument or a variable cannot hold a zero byte"));
    }
    // Its text is left out of the message, since it may be a secret.
    if let Some(position) = env.iter().position(|variable| variable.find('=').is_none_or(|at| at == 0)) {
        return Err(invalid!("variable number {} is not written as NAME=VALUE", position + 1));
    }
    match container.starts_with('-') || container.contains(|c: char| !c.is_ascii_graphic()) {
        true => Err(invalid!("{} is not the name of a container image", quoted(container))),
        false => Ok(()),
    }
}

impl Call<CreateJobRequest> {
    fn wish(&self) -> Result<Wish, Status> {
        let (request, entropy) = (&self.message, self.leader.ambient.entropy());
        check(request)?;
        let workdir = match Some(&request.workdir_ticket)
            .filter(|ticket| !ticket.is_empty())
            .map(|it| self.redeem(it))
            .transpose()?
        {
            Some(image) if image.source() != Source::Unspecified => {
                Err(invalid!("the ticket is not that of a working directory"))?
            }
            image => image.and_then(|image| image.root),
        };
        let (id, asked) = (JobId::from_entropy(entropy).to_string(), request.vm.clone().unwrap_or_default());
        let name = name_or_made_up("job", &asked.name, "job", entropy)?;
        let node = self.new_vm(&CreateVmRequest { name: name.clone(), queue: true, on_preempt: 0, ..asked })?;
        let (gpu, spot) = (node.spec().gpu.clone(), node.spec().spot);
        let node = store::Vm { job_id: id.clone(), needs_docker: !request.container.is_empty(), ..node };
        let nodes = self.multiplied(node, request.count)?;
        let order = Some(JobOrder {
            command: request.command.clone(),
            env: self.seal(String::from_iter(request.env.iter().map(|it| format!("{it}\0"))).as_bytes())?,
            container: request.container.clone(),
            workdir,
            run: 1,
            ..JobOrder::default()
        });
        let (tenant_id, vm_ids) = (self.tenant().to_owned(), nodes.iter().map(|node| node.id.clone()).collect());
        Ok(Wish::Run(store::Job { id, name, tenant_id, vm_ids, order, gpu, spot, ..Default::default() }.into(), nodes))
    }
}

impl<T: Message> Call<T> {
    async fn act_on_job(&self, name: &str, action: impl FnOnce(String) -> Action) -> Result<String, Status> {
        self.commit(|state| {
            let job = state.compute.jobs.find(self.tenant(), name)?;
            self.caller.check_owns(state, &state.owned_job(job)).map(|()| action(job.id.clone()))
        })
        .await
    }

    fn reply_with_job(&self, name: &str) -> Reply<Job> {
        self.reply(|state| Ok(view(state, state.compute.jobs.find(self.tenant(), name)?)))
    }
}

#[tonic::async_trait]
impl JobService for Api {
    type ReadJobLogStream = BoxStream<'static, Result<JobOutput, Status>>;

    async fn create_job(&self, request: Request<CreateJobRequest>) -> Reply<Job> {
        let call = self.call(request)?;
        call.reply_with_job(&call.once(async |request| call.leader.placer.place(request, call.wish()?).await).await?)
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Reply<Job> {
        let call = self.call(request)?;
        call.reply_with_job(&call.message.job)
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |first: &str| state.compute.jobs.in_scope(call.tenant(), first).map(|job| view(state, job));
            let (jobs, next_page_token) = paginate(&call.message.page, from, |job| job.name.clone());
            Ok(ListJobsResponse { jobs, next_page_token })
        })
    }

    async fn cancel_job(&self, request: Request<CancelJobRequest>) -> Reply<Job> {
        let call = self.call(request)?;
        call.reply_with_job(&call.act_on_job(&call.message.job, Action::CancelJob).await?)
    }

    async fn delete_job(&self, request: Request<DeleteJobRequest>) -> Reply<DeleteJobResponse> {
        let call = self.call(request)?;
        Ok(Response::new(DeleteJobResponse { id: call.act_on_job(&call.message.job, Action::DeleteJob).await? }))
    }

    async fn read_job_log(&self, request: Request<ReadJobLogRequest>) -> Reply<Self::ReadJobLogStream> {
        let call = self.call(request)?;
        let ReadJobLogRequest { job, node, offset, follow, tail_bytes } = &call.message;
        let (vm, is_over) = self.core.read(|state| {
            let job = state.compute.jobs.find(call.tenant(), job)?;
            let last = job.vm_ids.len().saturating_sub(1);
            let id = job.vm_ids.get(*node as usize).ok_or_else(|| invalid!("its nodes' ranks are from 0 to {last}"))?;
            let vm = state.compute.vms.require(id)?;
            match state.arrival_of(id) {
                Some(_) => Err(Status::failed_precondition("its log is moving to another host; try again shortly")),
                None => Ok((vm.clone(), job.end_time_ms > 0)),
            }
        })?;
        if !vm.has_disk() {
            return Ok(Response::new(stream::empty().boxed()));
        }
        let target = if *follow && !is_over { Target::FollowJobLog } else { Target::JobLog };
        let open =
            Open { vm_id: vm.id, target: target.into(), offset: *offset, tail_bytes: *tail_bytes, ..Open::default() };
        let chunks = call.leader.links.open((&vm.host_id).into(), open, stream::pending().boxed()).await?;
        let decode = |chunk: Result<Chunk, _>| {
            let output = chunk.ok().and_then(|chunk| JobOutput::decode(chunk.data.as_slice()).ok());
            output.ok_or_else(|| Status::unavailable("its host broke off"))
        };
        Ok(Response::new(chunks.map(decode).boxed()))
    }
}
