"use strict";

// Reloads the page while "Refresh automatically" is ticked. The choice lasts as long as the tab.
window.addEventListener("load", () => {
    const PAUSE_MS = 5000;
    const KEY = "django_redislock.refresh";
    const box = document.getElementById("lock-refresh");
    if (!box) {
        return;
    }
    box.checked = sessionStorage.getItem(KEY) === "true";
    box.addEventListener("change", () => sessionStorage.setItem(KEY, box.checked));

    const timer = setInterval(() => {
        const inUse = document.querySelector(".action-select:checked, #searchbar:focus");
        if (box.checked && !inUse) {
            location.reload();
        }
    }, PAUSE_MS);
    // A slow page, as when Redis hangs, must not be overtaken by the next reload.
    window.addEventListener("beforeunload", () => clearInterval(timer));
});
