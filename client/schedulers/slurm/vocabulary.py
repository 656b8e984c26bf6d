"""Slurm's own words, which a bug report keeps."""

VOCABULARY = """
    all local noconvert Format states user array jobs show config BF CA CD DL F NF OOM PR TO
    details oneliner node partition reservation federation noheader parsable2 withassoc where
    cluster id uname uid gid

    JobID ArrayJobID ArrayTaskID UserID UserName State Reason PriorityLong SubmitTime EligibleTime
    StartTime EndTime TimeLimit BatchHost NumCPUs NumNodes NumTasks Sockets tres-alloc tres-per-job
    tres-per-node tres-per-task tres-per-socket Name Comment WCKey Account
    RUNNING CONFIGURING COMPLETING RESIZING SIGNALING STOPPED PENDING REQUEUED REQUEUE_FED
    EXPEDITING SUSPENDED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT COMPLETED CANCELLED FAILED TIMEOUT
    PREEMPTED NODE_FAIL BOOT_FAIL DEADLINE OUT_OF_MEMORY REVOKED STAGE_OUT
    None Priority Resources NonZeroExitCode ReqNodeNotAvail JobArrayTaskLimit JobHeldUser
    JobHeldAdmin JobHoldMaxRequeue ReservationDeleted Dependency DependencyNeverSatisfied BeginTime
    BadConstraints InvalidAccount InvalidQOS AccountNotAllowed QOSNotAllowed JobLaunchFailure
    BurstBufferOperation PartitionTimeLimit PartitionNodeLimit PartitionConfig MaxMemPerLimit

    NodeName CoresPerSocket CPUAlloc CPUEfctv CPUTot Gres GresUsed RealMemory AllocMem CoreSpecCount
    CPUSpecList MemSpecLimit ThreadsPerCore Owner MCS_label Partitions
    idle mixed allocated completing planned cloud dynamic_norm dynamic_future powered_down
    powering_up powering_down drain down fail maint maintenance reserved not_responding

    PartitionName AllowGroups AllowAccounts DenyAccounts AllowQos DenyQos AllocNodes Alternate
    Default QoS DisableRootJobs Exclusive MaxNodes MaxTime MinNodes MaxCPUsPerNode MaxCPUsPerSocket
    RootOnly ReqResv OverSubscribe SelectTypeParameters MaxMemPerNode MaxMemPerCPU
    UP INACTIVE YES FORCE TOPO

    ReservationName Nodes Flags CoreIDs TRES Users Groups Accounts reservations in the system
    FLEX MAGNETIC HOURLY DAILY WEEKDAY WEEKEND WEEKLY

    DefaultAccount DefaultQOS Lineage MaxWall MinTRES MaxTRES MaxTRESPerNode MaxTRESPerUser
    MaxTRESPerAccount GrpTRES OverPartQOS PartitionMinNodes

    allocations duplicates starttime endtime now JobIDRaw Submit Start End Timelimit NodeList
    AllocTRES JobName by assigned PurgeJobAfter NONE hours days months

    n a Unknown UNLIMITED INVALID NOT_SET cpu mem gpu shard mps billing S IDX
    Configuration data as of MinJobAge sec PrivateData SlurmUser SLURM_VERSION ClusterName
    JobSubmitPlugins AccountingStorageType accounting_storage slurmdbd AccountingStorageEnforce
    associations limits SelectType select linear cons_tres CR_CORE CR_CORE_MEMORY CR_CPU
    CR_CPU_MEMORY CR_SOCKET CR_SOCKET_MEMORY CliFilterPlugins
"""
