-- The mini cluster's submit filter. It enforces the rule set that /etc/slurm/rules names, if any.

local function refuse(why)
    slurm.log_user(why)
    return slurm.ERROR
end

local rules = {}

-- As at TACC: whole nodes, so no --mem and no --gres, and no sbatch on compute nodes.
rules["whole-nodes"] = function(job)
    if job.alloc_node:find("gpu") then return refuse("sbatch is not available on compute nodes") end
    if job.min_mem_per_node or job.min_mem_per_cpu then return refuse("memory may not be requested") end
    if job.tres_per_node or job.tres_per_job then return refuse("GPUs may not be requested") end
    job.shared, job.min_mem_per_node = 0, 0
end

-- As on DelftBlue.
rules["per-cpu-memory"] = function(job)
    if not job.min_mem_per_cpu then return refuse("give memory with --mem-per-cpu") end
end

-- As at NERSC. slurm/rules/apply adds a cap of five queued jobs.
rules["account"] = function(job)
    if not job.account then return refuse("give --account") end
    if not (job.features or ""):find("gpu") then return refuse("give --constraint=gpu") end
end

-- A filter that gives jobs names of its own, and sends the short ones to another partition.
rules["renaming"] = function(job)
    job.name = "science-" .. job.user_id
    if job.time_limit <= 30 then job.partition = "short" end
end

-- As on Frontier and LUMI, a job gets one thread of each core. slurm/rules/apply reserves two cores of each node.
rules["reserved-cores"] = function(job)
    if job.threads_per_core == slurm.NO_VAL16 then job.threads_per_core = 1 end
end

local function current()
    local file = io.open("/etc/slurm/rules")
    if not file then return nil end
    local name = file:read("*l")
    file:close()
    return name
end

function slurm_job_submit(job)
    local rule = rules[current() or "none"]
    return rule and rule(job) or slurm.SUCCESS
end

function slurm_job_modify(_, _, _, user)
    if current() == "private" and user ~= 0 then return refuse("jobs may not be changed") end
    return slurm.SUCCESS
end
